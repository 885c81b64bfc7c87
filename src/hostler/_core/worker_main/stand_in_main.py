"""The `__main__` of a process that a function or a notebook has started. See `stand_in.py`."""

from hostler._core.worker_main import stand_in

if __name__ == "__main__":
    stand_in.run_again()
elif __name__ == "__mp_main__":
    __getattr__ = stand_in.attribute_loader()
