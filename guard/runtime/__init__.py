"""From chat messages to scores: messages -> chat -> reader -> tap -> readout."""
