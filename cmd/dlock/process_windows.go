package main

import (
	"os"
	"os/exec"
	"time"

	"github.com/spf13/cobra"
)

// supervise runs cmd, and terminates it as soon as the lease is lost. Windows
// has no TERM to send first, and what cmd has started is not followed.
func supervise(cmd *exec.Cmd, lease hold, _ time.Duration, signals chan os.Signal) (ending, error) {
	if err := lease.Err(); err != nil {
		return ending{}, err
	}
	if err := cmd.Start(); err != nil {
		return ending{}, cannotRun(err)
	}
	done := make(chan error, 1)
	go func() { done <- cmd.Wait() }()
	var end ending
	for lost := lease.Context().Done(); ; {
		select {
		case <-lost:
			lost = nil
			_ = cmd.Process.Kill() // fails if it has just ended
		case <-signals: // the console has told the command too
			end.cancelled = true
		case <-done:
			if !cmd.ProcessState.Success() {
				end.status = &failure{code: cmd.ProcessState.ExitCode()}
			}
			return end, nil
		}
	}
}

func keepIgnored() {}

func cancels(os.Signal) bool { return true }

func (*interruption) raise() {}

func hiddenCommands() []*cobra.Command { return nil }
