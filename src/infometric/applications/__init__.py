"""What people do with a result: merging, EWC and comparison."""
