import torch


def run_with_threads(thread_count, function):
    """Return `function()`, computed with torch's thread count set to `thread_count`."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return function()
    finally:
        torch.set_num_threads(previous_count)
