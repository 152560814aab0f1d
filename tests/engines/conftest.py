import pytest
import trustme


@pytest.fixture
def tenant_options(serve, tmp_path):
    """An adapter's options for a daemon behind mutual TLS, as the tenant "a". The tenant "b" has the token "b"."""
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("engine")

    def file(name, pem):
        pem.write_to_path(tmp_path / name)
        return str(tmp_path / name)

    def identity(name, own):
        return {"tls_cert": file(name, own.cert_chain_pems[0]), "tls_key": file(f"{name}.key", own.private_key_pem)}

    ca = file("ca", authority.cert_pem)
    listen = {"listen": "127.0.0.1:0", "token": "admin", "tls_client_ca": ca, **identity("server", server)}
    daemon = serve(server=listen, tenants={"a.token": "a", "b.token": "b"})
    return {"address": daemon.banner[-1].split()[-1], "token": "a", "tls_ca": ca, **identity("client", client)}
