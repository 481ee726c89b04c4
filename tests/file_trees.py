"""Creates empty files, for tests of code that lists images without decoding them."""


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
