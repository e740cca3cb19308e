"""Races attn against the attention kernels that are installed. See docs/performance.md."""
