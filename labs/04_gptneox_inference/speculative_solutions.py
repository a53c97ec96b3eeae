"""One answer to each exercise of notebook 4.7, and at the end the mistakes that the checker must catch."""


def look_up(text):
    guess = None
    for match in range(1, len(text)):
        for end in range(match, len(text)):
            if text[end - match : end] == text[-match:]:
                guess = text[end]  # a longer ending, or a later place, replaces it
    return guess


def output_of(q, keep, fallback):
    kept = [guessed * chance for guessed, chance in zip(q, keep)]
    rejected = 1 - sum(kept)
    return [direct + rejected * drawn for direct, drawn in zip(kept, fallback)]


def check_rows(batch, last, guesses):
    logits = batch.feed({row: [last[row], *guessed] for row, guessed in enumerate(guesses)})
    added = []
    for row, guessed in enumerate(guesses):
        best = logits[row].argmax(1).tolist()
        right = 0
        for guess, token in zip(guessed, best):
            if guess != token:
                break
            right += 1
        batch.rewind(row, batch.lengths[row] - (len(guessed) - right))
        added.append(best[: right + 1])
    return added


def _last_token_only(text):
    return next((text[end] for end in range(len(text) - 1, 0, -1) if text[end - 1] == text[-1]), None)


def _four_tokens_at_most(text):
    ends = [end for end in range(4, len(text)) if text[end - 4 : end] == text[-4:]]
    return text[ends[-1]] if ends else look_up(text)


def _first_place(text):
    for match in range(len(text) - 1, 0, -1):
        for end in range(match, len(text)):
            if text[end - match : end] == text[-match:]:
                return text[end]
    return None


def _rescaled(q, keep, fallback):
    output = [guessed * chance + (1 - chance) * drawn for guessed, chance, drawn in zip(q, keep, fallback)]
    return [each / sum(output) for each in output]


def _never_rewinds(batch, last, guesses):
    batch.rewind = lambda row, length: None
    return check_rows(batch, last, guesses)


def _feeds_row_by_row(batch, last, guesses):
    feed = batch.feed
    batch.feed = lambda tokens: {row: feed({row: ids})[row] for row, ids in tokens.items()}
    return check_rows(batch, last, guesses)


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "look_up": [
        (_last_token_only, "the longest ending"),
        (_four_tokens_at_most, "the longest ending"),
        (_first_place, "the latest place counts"),
        (lambda text: text[-1], "the answer is None"),
    ],
    "output_of": [
        (lambda q, keep, fallback: [guessed * chance for guessed, chance in zip(q, keep)], "adds up to"),
        (_rescaled, "after any rejection"),
    ],
    "check_rows": [
        (_never_rewinds, "is left holding"),
        (_feeds_row_by_row, "make just one"),
        (lambda *arguments: [added[:-1] for added in check_rows(*arguments)], "the model's own token"),
    ],
}
