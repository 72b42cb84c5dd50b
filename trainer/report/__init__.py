"""`report.html`: one page that shows what a run did, or compares several."""
