"""Stands in for an Ascend NPU in tests. Nothing here is hardware, and nothing here ships.

`kernels` models the vendor's kernels with their defects. They are reached either from CPU tensors through the recorded
schemas (`on_cpu`), or from `npu:0` tensors through the real torch_npu wheel over stub CANN libraries (`on_wheel`).
`rules` watches every PyTorch op in between. `trace` leaves torch_npu's own kernels in place instead, and watches what
they ask of CANN.
"""
