"""What every task shares: the options, the facts of a run, and the steps that know no task."""
