from rlaunch.play.goals import goal_cosines as goal_cosines
