"""`outlast chat`: a conversation with a task about the current checkout."""
