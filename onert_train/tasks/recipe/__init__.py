"""The parts of the default recipe: learning rates, class weights, a fitted head, and the check of a scaling."""
