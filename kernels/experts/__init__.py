"""A mixture of experts: sorting tokens by expert, the experts' products, and the weighted sum."""
