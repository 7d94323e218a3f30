"""The processes between the caller and the ranks.

    caller -> fork server -> release server -> agent -> ranks
              imports torch  imports DeepSpeed  one for each job

DeepSpeed keeps global state, so every run needs fresh processes, and forking spares them the imports. Open
`server_link.py` first, which is the caller's end. `fork_server.py` holds both servers, and `messages.py` what
passes between them. `agent.py` starts the ranks, and `supervision.py` kills them. On a cluster, `node.py`
starts an agent on each node.
"""
