"""What the tests of the page's reports share."""


def poll(page):
    """Make the page ask now, as when its tab comes to the front."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def row_of(page, text):
    return page.locator("#sessions > li", has_text=text)


def marked_turns(row):
    return [column.get_attribute("aria-label").partition(":")[0] for column in row.locator(".miss").all()]
