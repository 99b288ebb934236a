"""Named tensors in, reduced tensors out. It knows no model, optimizer or transport."""
