package ability

import (
	"context"
	"errors"
	"regexp"

	"github.com/dlock/dlock/backend"
)

// Scratch marks a prefix that one run of dlock verify has made up for itself. Twelve
// random letters or digits and a slash follow it, and end the prefix.
const Scratch = "verify-"

// A Purger is a backend that can clean up after dlock verify.
type Purger interface {
	// Purge deletes everything under the backend's prefix and under any longer one:
	// entries, records, and what never expires. Nobody may be using them. It calls
	// [CheckScratch] first, and gives each request a time limit of its own.
	Purge(ctx context.Context) error
}

var scratch = regexp.MustCompile(Scratch + `[a-z0-9]{12}/$`)

// CheckScratch refuses a prefix that could have anyone's real locks under it.
func CheckScratch(prefix string) error {
	if !scratch.MatchString(prefix) {
		return backend.Permanent(errors.New("only a prefix that dlock verify has made up can be purged"))
	}
	return nil
}
