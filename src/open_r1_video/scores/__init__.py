"""From replies to what is said of them: graded records, the swapped control, intervals and the verdict."""
