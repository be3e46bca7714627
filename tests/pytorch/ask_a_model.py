"""A language model that answers one prompt for each run of this program, for `evenbeat audit`.

    evenbeat audit --input '4:one secret' --input '8:and another' -- python3 -S ask_a_model.py {}

The input is the number of tokens to write, and the prompt. Starting PyTorch takes far longer than a
trial should, so the first run in a session starts a process that keeps the model, as a service
would. That process ends with the session.
"""

import os
import socket
import sys
import time

ADDRESS = f"\0{os.environ['EVENBEAT_SESSION']}-model"


def serve():
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4)).cuda().half().eval()
    torch.backends.cuda.enable_cudnn_sdp(False)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(ADDRESS)
    listener.listen()
    listener.settimeout(1)
    while True:
        try:
            asker = listener.accept()[0]
        except TimeoutError:
            # This fails once the session is over.
            torch.cuda.mem_get_info()
            continue
        with asker:
            count, prompt = asker.recv(1024).split(b":", 1)
            tokens = model.generate(
                torch.tensor([list(prompt)]).cuda(),
                max_new_tokens=int(count),
                min_new_tokens=int(count),
                pad_token_id=0,
            )
            asker.sendall(bytes([len(tokens[0, len(prompt) :].tolist())]))


def ask(question):
    model = socket.socket(socket.AF_UNIX)
    if model.connect_ex(ADDRESS):
        # The audit ends a run's process group, so the service needs one of its own.
        os.posix_spawn(sys.executable, [sys.executable, __file__], os.environ, setsid=True)
        deadline = time.monotonic() + 100
        while model.connect_ex(ADDRESS):
            assert time.monotonic() < deadline, "the model did not start"
            time.sleep(0.1)
    model.sendall(question.encode())
    assert model.recv(1)[0] == int(question.split(":")[0])


if __name__ == "__main__":
    ask(sys.argv[1]) if len(sys.argv) > 1 else serve()
