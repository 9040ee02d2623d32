"""All the ways in which the daemon may differ from Triton alone. The manual has the same list."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from differential.calls import Answers, Failure, Request, Response
from differential.configs import Model

SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


@dataclass(frozen=True)
class Mismatch:
    request: Request
    tritons: Answers
    ours: Answers
    native: bool
    model: Model


def only_the_code_differs(it: Mismatch) -> bool:
    def without_codes(answers: Answers) -> Answers:
        return [Failure(one.text) if isinstance(one, Failure) else one for one in answers]

    return it.native and without_codes(it.tritons) == without_codes(it.ours)


def only_sequence_parameters_are_missing(it: Mismatch) -> bool:
    def without_them(response: Response) -> Response:
        kept = {k: v for k, v in response.parameters.items() if k not in SEQUENCE_PARAMETERS}
        return replace(response, parameters=kept)

    expected = [without_them(one) if isinstance(one, Response) else one for one in it.tritons]
    return it.native and expected == it.ours


def both_refuse_a_malformed_request(it: Mismatch) -> bool:
    return it.native and it.request.malformed and is_refusal(it.tritons) and is_refusal(it.ours)


def an_empty_batch_is_refused(it: Mismatch) -> bool:
    empty = any(len(array) == 0 for array in it.request.inputs.values())
    return it.native and it.model.max_batch_size > 0 and empty and is_refusal(it.ours)


def a_missing_input_is_refused(it: Mismatch) -> bool:
    """Triton 2.51 only counts the inputs, so an optional one can stand in for a required one."""
    required = {tensor.name for tensor in it.model.inputs if not tensor.optional}
    return it.native and not required <= it.request.inputs.keys() and is_refusal(it.ours)


def is_refusal(answers: Answers) -> bool:
    return len(answers) == 1 and isinstance(answers[0], Failure)


# With None, the generated traffic never brings the difference about, so it excuses nothing.
ALLOWED: dict[str, Callable[[Mismatch], bool] | None] = {
    "The native API has its own reasons in place of gRPC codes.": only_the_code_differs,
    "The native API refuses a malformed request in its own words.": both_refuse_a_malformed_request,
    "The native API refuses an empty batch.": an_empty_batch_is_refused,
    "The native API refuses a request that lacks a required input.": a_missing_input_is_refused,
    "The native API leaves out the sequence parameters that Triton adds to an ensemble's "
    "responses.": only_sequence_parameters_are_missing,
    "A sequence's id is substituted when another session holds it.": None,
    "A process cannot reach one sequence both through an ensemble and through its step.": None,
    "On a stream to a decoupled model, a request's id is substituted while another open request "
    "has it, if it is empty or a step's. Replies have the caller's.": None,
    "A sequence stays on the version of the model that it started on.": None,
    "An output in a layout that outgrows its declaration after keeping to it fails once.": None,
}


def is_allowed(mismatch: Mismatch) -> bool:
    return any(excuses(mismatch) for excuses in ALLOWED.values() if excuses)
