import socket

from tests.servers.programs import claim_port, free_port


def test_a_port_is_given_out_once_even_before_its_server_listens():
    port = free_port()
    assert not claim_port(port)
    with socket.socket() as server:
        server.bind(("127.0.0.1", port))
