import torch

x = torch.zeros(2, requires_grad=True)
(x**0.5).sum().backward()
