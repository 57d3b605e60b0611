package main

import (
	"os"
	"testing"

	"go.uber.org/goleak"
)

// beDlock makes the test binary act as the command, so that no test builds one.
const beDlock = "DLOCK_TEST_BE_DLOCK"

func TestMain(m *testing.M) {
	if os.Getenv(beDlock) != "" {
		main()
		os.Exit(0)
	}
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
