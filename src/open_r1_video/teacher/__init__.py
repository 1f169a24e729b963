"""What the teacher is shown, and where its weights come from."""
