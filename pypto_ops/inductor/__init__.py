"""`torch.compile(backend="pypto")`. Only `backend` and `fusion` import Inductor, which is slow."""
