"""The program torchft_lighthouse, without the seconds that its package takes to import torch."""

import importlib.util
import sys

sys.modules["torchft"] = importlib.util.module_from_spec(importlib.util.find_spec("torchft"))
importlib.import_module("torchft._torchft").lighthouse_main()
