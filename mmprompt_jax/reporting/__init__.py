"""`report`: tables, figures and one page for a run or a sweep, from what the runs stored."""
