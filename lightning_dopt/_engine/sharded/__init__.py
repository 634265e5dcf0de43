"""Groups whose weights are spread over their processes by FSDP2."""
