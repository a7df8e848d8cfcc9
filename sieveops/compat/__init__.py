"""Other libraries' calls on top of sieveops: `from sieveops.compat import deep_gemm, flash_mla`."""
