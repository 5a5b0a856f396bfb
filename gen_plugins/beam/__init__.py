"""The one beam search. An engine supplies log-probabilities, and follows the parents."""
