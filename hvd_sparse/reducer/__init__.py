"""Reduces named tensors over the ranks. It knows no model, optimizer or particular transport."""
