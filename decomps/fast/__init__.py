"""Lean forwards and closed-form backwards, which a compile traces in place of the refs.

A ref guards each operand so that autograd finds the stated gradient, and a compiler pays for every
guard twice. A form states the value and the gradient apart. It is held to the same check as its
ref, and any call that it declines runs the ref. The two may differ where no rule states a
gradient, as for an infinite upstream gradient.
"""

from . import entropy as entropies
from . import logistic
from . import logsum as logsums
from . import power as powers
from . import scan as scans
from . import selection as selections
from . import softmax as softmaxes

FORMS = {
    formula: form
    for family in (entropies, logistic, logsums, powers, scans, selections, softmaxes)
    for formula, form in family.FORMS.items()
}
"""From a ref's formula to its form."""
