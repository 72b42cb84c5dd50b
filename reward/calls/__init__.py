"""What a user's reward function asks for, and the calls that give it that."""
