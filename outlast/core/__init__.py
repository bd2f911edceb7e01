"""What every other part shares: contracts, the conversation, errors and settings."""
