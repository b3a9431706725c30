"""torchrun on one node, with its rendezvous on loopback. It takes torchrun's arguments.

torchrun's store listens on every interface, whatever address it is given. Stores of one process
that name the same port share a server, so this starts that server first, on a loopback socket.
"""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    server = TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
