"""The ops that give a loss its gradients without saving its logits."""
