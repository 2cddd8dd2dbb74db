"""Races lone matrix products of random shapes against NumPy's BLAS, and fits the model that chooses between the two."""

import argparse
import functools
import math
import statistics
import time
from typing import NamedTuple
from unittest import mock

import numpy as np

import fusedflow as ff

LAYOUTS = {"a @ b": lambda a, b: a @ b, "a @ b.T": lambda a, b: a @ b.T, "a.T @ b": lambda a, b: a.T @ b}
LARGEST, TURNS, SECONDS, TOGETHER = 8_000_000, 5, 0.004, 20
