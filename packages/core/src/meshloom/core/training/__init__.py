"""The training loop. Read `trainer.py` first, and then `train_module.py`."""
