"""A real Mosquitto on loopback."""

import datetime
import getpass
import ipaddress
import socket
import subprocess
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from paho.mqtt.client import CallbackAPIVersion, Client

from support.commands import require_program

TIMEOUT_S = 30


def wait_until(condition, step=lambda: None):
    """Call `step` until `condition()` is true. Fail after TIMEOUT_S."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline_s, f"the condition is still false after {TIMEOUT_S} s"
        step()
        time.sleep(0.01)


def find_free_port():
    """Return a TCP port that is unused on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_certificate():
    """Write a self-signed certificate for 127.0.0.1 to ca.pem, and its key to key.pem."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    day = datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    Path("ca.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    Path("key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


class Mosquitto:
    """A broker with an anonymous port, and one with TLS and a password. `received` has each (topic, payload)."""

    def __init__(self):
        self.program = require_program("mosquitto", "mosquitto")
        self.port = find_free_port()
        self.tls_port = find_free_port()
        self.received = []
        self.url = f"mqtt://127.0.0.1:{self.port}"
        write_certificate()
        subprocess.run(
            [require_program("mosquitto_passwd", "mosquitto"), "-c", "-b", "passwords", "me", "s@cret"], check=True
        )
        lines = [f"user {getpass.getuser()}", "per_listener_settings true", f"listener {self.port} 127.0.0.1"]
        lines += ["allow_anonymous true", f"listener {self.tls_port} 127.0.0.1", "password_file passwords"]
        Path("mosquitto.conf").write_text("\n".join([*lines, "certfile ca.pem", "keyfile key.pem", ""]))

    def start(self):
        self.process = subprocess.Popen([self.program, "-c", "mosquitto.conf"], stderr=subprocess.DEVNULL)
        self.client = Client(CallbackAPIVersion.VERSION2)
        subscribed = []
        self.client.on_connect = lambda client, *_: client.subscribe("#", 1)
        self.client.on_subscribe = lambda *_: subscribed.append(True)
        self.client.on_message = lambda _, __, message: self.received.append((message.topic, message.payload))
        self.client.reconnect_delay_set(0.05, 0.05)
        self.client.connect_async("127.0.0.1", self.port)
        self.client.loop_start()
        wait_until(lambda: subscribed)

    def stop(self):
        self.client.disconnect()
        self.client.loop_stop()
        self.process.kill()
        self.process.wait()

    def get_payloads(self, subtopic):
        """Return the payloads received on topics whose last level is `subtopic`."""
        return [payload for topic, payload in self.received if topic.endswith(f"/{subtopic}")]
