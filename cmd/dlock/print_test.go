package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/dlock/dlock"
)

func TestOutputCannotDriveATerminal(t *testing.T) {
	for _, text := range []string{"a\x1b[2J", "\u009b\x7f", "two\nlines", "tab\there", "\u202eflipped", "\U000e0001"} {
		var table, object strings.Builder
		must(t, printTable(&table, [][]string{{text, "next"}}))
		must(t, printJSON(&object, text))
		for _, out := range []string{table.String(), object.String()} {
			if strings.ContainsFunc(strings.TrimSuffix(out, "\n"), hidden) {
				t.Errorf("%q was printed as %q", text, out)
			}
		}
		var back string
		if must(t, json.Unmarshal([]byte(object.String()), &back)); back != text {
			t.Errorf("%q came back from JSON as %q", text, back)
		}
	}
}

func TestPlainQuotesOnlyWhatItMust(t *testing.T) {
	for text, want := range map[string]string{"naïve name": "naïve name", "pad ": `"pad "`, `"x"`: `"\"x\""`, "\xff": `"\xff"`} {
		if got := plain(text); got != want {
			t.Errorf("plain(%q) = %s, want %s", text, got, want)
		}
	}
}

func TestRedactHidesPasswords(t *testing.T) {
	for _, url := range []string{"redis://:hunter2@host", "redis+sentinel://host/m?sentinel_password=hunter2"} {
		if got := redact("unknown command " + url); strings.Contains(got, "hunter2") || !strings.HasPrefix(got, "unknown command redis") {
			t.Errorf("got %q", got)
		}
	}
}

func TestListIsSortedAndNamesHolders(t *testing.T) {
	s, err := dlock.Open(t.Context(), "mem://", dlock.WithLabel("job"))
	must(t, err)
	defer s.Close()
	for _, l := range []dlock.Locker{s.Semaphore("b", 3), s.Semaphore("b", 3), s.Mutex("a")} {
		lease, err := l.Lock(t.Context())
		must(t, err)
		defer lease.Unlock()
	}
	states, err := inspectAll(t.Context(), s, "")
	must(t, err)
	if len(states) != 2 || states[0].Name != "a" || states[1].Holders[0].mode() != "permit/3" || !strings.HasSuffix(states[1].heldBy(), "(job) and 1 more") {
		t.Errorf("got %+v", states)
	}
}
