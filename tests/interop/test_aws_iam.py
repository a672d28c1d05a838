"""MSK's IAM login, on a real broker that has AWS's own signer judge each token. The credentials are made up."""

import base64
import json
import os
import subprocess
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
import yaml
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
from botocore.credentials import CredentialProvider, Credentials
from conftest import BINARY, ROOT, eventually, free_port, run, serve

SECRET, SESSION, REGION, PORT = "made/up+secret", "made/up+session=", "eu-west-1", 18800
LIFETIME_SECONDS = 6


def parts(token):
    url = urlsplit(base64.urlsafe_b64decode(token + "===").decode())
    return {name: value for name, value in parse_qsl(url.query) if name != "User-Agent"} | {"host": url.netloc}


def as_aws_signs_it(offered):
    class MadeUp(CredentialProvider):
        def load(self):
            return Credentials(offered["X-Amz-Credential"].split("/")[0], SECRET, offered.get("X-Amz-Security-Token"))

    signed_at = datetime.strptime(offered["X-Amz-Date"], "%Y%m%dT%H%M%SZ")
    with patch("botocore.auth.get_current_datetime", return_value=signed_at):
        token, expires_ms = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(REGION, MadeUp())
    return parts(token), expires_ms


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    folder, accepted = tmp_path_factory.mktemp("msk"), []

    class Check(BaseHTTPRequestHandler):
        def do_GET(self):
            offered = parts(self.path[1:])
            expected, expires_ms = as_aws_signs_it(offered)
            if offered != expected:
                return self.send_error(403)
            accepted.append(key := offered["X-Amz-Credential"].split("/")[0])
            if key.startswith("UNTIL"):
                expires_ms = int(key.removeprefix("UNTIL")) * 1000
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(expires_ms).encode())

    kafka = ROOT / "scripts/kafka"
    run("javac", "-cp", run(kafka, "jars").strip() + "/*", "-d", folder, ROOT / "tests/interop/TokenCheck.java")
    with serve(Check) as url:
        env = os.environ | {"KAFKA_DIR": str(folder / "kafka"), "KAFKA_BROKERS": "1", "KAFKA_PORT": str(PORT)}
        env |= {"KAFKA_CLASSPATH": str(folder), "TOKEN_CHECK_URL": f"{url}/"}
        env["KAFKA_PROPERTIES"] = "listener.name.sasl.oauthbearer.sasl.server.callback.handler.class=TokenCheck"
        try:
            run(kafka, "start", env=env)
            for topic in ["plain", "once"]:
                run(kafka, "topic", topic, 1, env=env)
            yield folder, accepted
        finally:
            run(kafka, "stop", env=env)


def configure(folder):
    port, file = free_port(), folder / "keyway.yaml"
    kafka = {"brokers": [f"127.0.0.1:{PORT + 31}"], "aws_iam": {"region": REGION}}
    kafka["properties"] = {"ssl.ca.location": str(folder / "kafka/cert.pem")}
    topics = {"plain": {"partitions": 1}, "once": {"partitions": 1, "delivery": "exactly_once"}}
    settings = {"listen": f"127.0.0.1:{port}", "admin_listen": "127.0.0.1:0", "kafka": kafka, "topics": topics}
    file.write_text(yaml.safe_dump(settings))
    return file, f"http://127.0.0.1:{port}"


def only(folder, **variables):
    """An environment in which the credential chain can find nothing but what the test gives it."""
    return {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"} | variables


def test_fixed_credentials_right_wrong_and_missing(broker):
    folder, accepted = broker
    check = [BINARY, "check", "--config", configure(folder)[0]]
    run(*check, env=only(folder, AWS_ACCESS_KEY_ID="FIXED", AWS_SECRET_ACCESS_KEY=SECRET))
    assert "FIXED" in accepted
    for variables, cause in [
        ({"AWS_ACCESS_KEY_ID": "FIXED", "AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "the broker refused the token"),
        ({}, "no AWS IAM token: found no credentials"),
    ]:
        ran = subprocess.run(check, env=only(folder, **variables), capture_output=True, text=True)
        assert ran.returncode == 1 and cause in ran.stdout + ran.stderr, ran
        assert "wrong-secret" not in ran.stdout + ran.stderr


def test_expiring_credentials_are_renewed_on_every_connection(broker, spawn):
    folder, accepted = broker

    class ContainerCredentials(BaseHTTPRequestHandler):
        def do_GET(self):
            until = int(time.time()) + LIFETIME_SECONDS
            answer = {"AccessKeyId": f"UNTIL{until}", "SecretAccessKey": SECRET, "Token": SESSION}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(answer | {"Expiration": datetime.fromtimestamp(until, UTC).isoformat()}).encode()
            )

    with serve(ContainerCredentials) as source:
        file, url = configure(folder)
        env = only(folder, AWS_CONTAINER_CREDENTIALS_FULL_URI=source)
        spawn(BINARY, "serve", "--config", file, env=env)
        eventually(lambda: requests.get(f"{url}/v1/topics").ok)
        for number in range(4 * LIFETIME_SECONDS * 2):
            for topic in ["plain", "once"]:
                headers = {"Idempotency-Key": str(number)}
                answer = requests.post(f"{url}/v1/topics/{topic}/events?key=k", json=number, headers=headers)
                assert answer.ok, answer.text
            time.sleep(0.5)
        assert "Found 48 records" in run(BINARY, "find", "--config", file, "--topic", "once", "k", env=env)
    assert len({key for key in accepted if key.startswith("UNTIL")}) >= 4
