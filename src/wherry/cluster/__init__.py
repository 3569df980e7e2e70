"""Models on several replicas, which Ray Serve places and keeps alive."""

from importlib.util import find_spec

from wherry.cluster.host import Cluster
from wherry.cluster.ray_runtime import connect
from wherry.errors import WherryError
from wherry.store.store import Store


def start_cluster(address: str, replicas: int | None, store: Store) -> Cluster:
    """Returns once every replica is running."""
    if not find_spec("ray"):
        raise WherryError('--ray needs Ray, which is not installed; run pip install ".[cluster]"')
    own_settings = connect(address)
    from wherry.cluster.deployments import Deployments

    return Cluster(Deployments(replicas, own_settings), store)
