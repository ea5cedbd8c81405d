"""From the files that a user has to a data set, in two resumable passes."""
