from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY = Fernet.generate_key()


def use():
    box, signer = Fernet(KEY), Ed25519PrivateKey.generate()
    return {
        "text": box.decrypt(box.encrypt(b"secret")).decode(),
        "fresh": [KEY.decode(), signer.private_bytes_raw().hex()],
    }
