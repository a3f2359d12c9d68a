"""Models of the outcome: searched, written or learned, and those of its hazard and of its being missing.

`model` has the contract, and `choice` says which model an analysis gets. `regression` fits one from plain arrays.
"""
