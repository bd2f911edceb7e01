"""What an app defines: agents and their tools, and what Outlast says to their models."""
