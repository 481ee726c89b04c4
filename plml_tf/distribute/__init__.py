"""Distribution strategies, worker groups and batched inference."""
