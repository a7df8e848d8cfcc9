"""The models whose indexer picks among pools of tokens: DeepSeek V4 and V4.1, and GLM5Next."""
