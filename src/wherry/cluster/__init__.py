"""Models on several replicas, which Ray Serve places and keeps alive."""

from importlib.util import find_spec

from wherry.cluster.host import ClusterHost
from wherry.cluster.ray_runtime import OWN, connect
from wherry.config import Config
from wherry.errors import WherryError


def start_cluster(address: str, replicas: int | None, config: Config) -> ClusterHost:
    """Returns once every replica is running."""
    if not find_spec("ray"):
        raise WherryError('--ray needs Ray, which is not installed; run pip install ".[cluster]"')
    connect(address, config.engine.cache_folder)
    from wherry.cluster.deployments import Deployments

    return ClusterHost(Deployments(replicas, config, is_own_ray=address == OWN), config)
