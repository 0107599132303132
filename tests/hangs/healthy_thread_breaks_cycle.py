"""Healthy: all main threads wait in a cycle of receives, which a slow thread ends."""

import threading
import time

import torch
import torch.distributed as dist


def send_later():
    time.sleep(12)
    dist.send(torch.ones(16), rank ^ 1)


dist.init_process_group("gloo")
rank = dist.get_rank()
print("step 0", flush=True)
sender = threading.Thread(target=send_later)
sender.start()
dist.recv(torch.ones(16), rank ^ 1)
sender.join()
dist.barrier()
dist.destroy_process_group()
