// Command prepare sets up what the testbed needs: its image or, with no
// container engine, local servers. It does nothing if they are there.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"

	"github.com/dlock/dlock/integration/testbed"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := testbed.Prepare(ctx, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		os.Exit(1)
	}
}
