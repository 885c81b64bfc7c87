"""`--via`: the launcher runs on another machine, and this one keeps a copy of its folder up to date."""
