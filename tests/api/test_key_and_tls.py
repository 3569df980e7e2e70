import datetime
import ipaddress
import re

import anthropic
import httpx
import ollama
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wherry.api.app import _ROUTES

from support.clients import anthropic_client, openai_client
from support.server import Server, free_port, run_cli, user

KEY = "open:sesame"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("locked"), WHERRY_API_KEY=KEY) as server:
        server.scripted("ahoy", name="m")
        yield server


@pytest.fixture
def tls(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=wherry"), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(addresses, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    files = {"WHERRY_TLS_CERT": tmp_path / "cert.pem", "WHERRY_TLS_KEY": tmp_path / "key.pem"}
    files["WHERRY_TLS_CERT"].write_bytes(certificate.public_bytes(pem))
    files["WHERRY_TLS_KEY"].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return {name: str(path) for name, path in files.items()}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"x-api-key": KEY[:-1]},
        {"authorization": f"Bearer {KEY}x"},
        {"authorization": KEY},
        {"authorization": b"Basic \xff="},
    ],
)
def test_without_the_key_only_health_answers(locked, headers):
    with httpx.Client(base_url=locked.url, headers=headers, trust_env=False) as stranger:
        admitted = {
            path
            for methods, path, *_ in _ROUTES
            for method in methods.split()
            if stranger.request(method, re.sub("{.*}", "x", path)).status_code != 401
        }
    assert admitted == {"/healthz", "/readyz"}


def test_each_client_sends_the_key_its_own_way_and_understands_a_refusal(locked):
    asked = {"model": "m", "messages": [user("hi")]}

    def by_ollama(key):
        client = ollama.Client(locked.url, headers={"Authorization": f"Bearer {key}"})
        return client.chat(**asked).message.content

    def by_openai(key):
        client = openai_client(locked.url, key)
        return client.chat.completions.create(**asked).choices[0].message.content

    def by_anthropic(key):
        client = anthropic_client(locked.url, key)
        return client.messages.create(max_tokens=9, **asked).content[0].text

    for ask, refusal in (
        (by_ollama, ollama.ResponseError),
        (by_openai, openai.AuthenticationError),
        (by_anthropic, anthropic.AuthenticationError),
    ):
        assert ask(KEY) == "ahoy"
        with pytest.raises(refusal, match="WHERRY_API_KEY"):
            ask("wrong")
    assert KEY not in locked.log


def test_a_preflight_needs_no_key(locked):
    asking = {"origin": "app://x", "access-control-request-method": "POST"}
    reply = httpx.options(f"{locked.url}/api/chat", headers=asking, trust_env=False)
    assert reply.status_code == 200


def test_commands_send_wherrys_key_and_never_ollamas(locked):
    assert b"m:latest" in locked.cli("list").stdout
    refused = run_cli("list", env={"WHERRY_HOST": locked.url, "OLLAMA_API_KEY": KEY})
    assert refused.returncode and b"WHERRY_API_KEY" in refused.stderr


def test_tls(tmp_path, tls):
    with Server(tmp_path / "server", **tls) as server:
        model = server.scripted("ahoy")
        trusting = server.env | {"SSL_CERT_FILE": tls["WHERRY_TLS_CERT"]}
        assert run_cli("run", model, "hi", env=trusting).stdout.strip() == b"ahoy"
        doubting = server.cli("list")
        assert doubting.returncode and b"SSL_CERT_FILE" in doubting.stderr


def test_a_certificate_that_cannot_be_used_stops_the_server(tmp_path, tls):
    for key, complaint in (
        ("", b"set both"),
        (tmp_path / "absent", b"No such file"),
        (tls["WHERRY_TLS_CERT"], b"unencrypted key"),
    ):
        env = tls | {"WHERRY_TLS_KEY": str(key), "WHERRY_HOST": f"127.0.0.1:{free_port()}"}
        result = run_cli("serve", env=env)
        assert result.returncode and complaint in result.stderr
        assert b"Traceback" not in result.stderr
