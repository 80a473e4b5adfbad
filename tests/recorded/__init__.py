"""Calls to the two policies that this package replaces, with what they returned or raised.

``original.jsonl`` is of the original policy. ``mk1.jsonl`` is of
``vllm_metal/modilify/commit_policy.py`` in ydy0615/vllm-metal at commit 289f090. Both were
recorded on a Linux CPU with MLX 0.32.5. The first line of each is the module's interface, and each
other line is one call, inputs included. To add a call, edit ``cases.py`` and record again::

    python -m tests.recorded.record original path/to/original_policy.py
    PYTHONPATH=vllm-metal python -m tests.recorded.record mk1 path/to/commit_policy.py
"""
