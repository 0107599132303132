"""Turns Megatron command lines and DeepSpeed configs into run specs."""
